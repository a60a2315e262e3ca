"""Characters that documents and web pages put in place of the plain ones that a command line needs."""

_LOOKALIKES = {
    "\u2010": "a typographic hyphen: type a plain -",
    "\u2011": "a no-break hyphen: type a plain -",
    "\u2013": "an en dash: type a plain - or --",
    "\u2014": "an em dash: type a plain - or --",
    "\u2212": "a minus sign: type a plain -",
    "\u00a0": "a no-break space: type a plain space",
    "\u200b": "a zero-width space: delete it",
    "\u2018": "a curly quote: type a plain '",
    "\u2019": "a curly quote: type a plain '",
    "\u201c": 'a curly quote: type a plain "',
    "\u201d": 'a curly quote: type a plain "',
}


def lookalike_advice(word: str) -> str | None:
    """Advice on the first such character in the word, if it has one."""
    for char in word:
        if char in _LOOKALIKES:
            return f"it holds {_LOOKALIKES[char]}"
    return None
