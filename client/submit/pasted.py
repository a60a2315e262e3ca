"""Characters that documents and web pages put in place of the plain ones that a command line needs."""

_LOOKALIKES = {
    "\u2010": "a typographic hyphen: type a plain -",
    "\u2011": "a no-break hyphen: type a plain -",
    "\u2013": "an en dash: type a plain - or --",
    "\u2014": "an em dash: type a plain - or --",
    "\u2212": "a minus sign: type a plain -",
    "\u00a0": "a no-break space: type a plain space",
    "\u200b": "a zero-width space: delete it",
    **dict.fromkeys("\u2018\u2019", "a curly quote: type a plain '"),
    **dict.fromkeys("\u201c\u201d", 'a curly quote: type a plain "'),
}


def lookalike(word: str) -> str:
    """Advice on the first such character in the word; empty if it has none."""
    return next((f"it holds {_LOOKALIKES[char]}" for char in word if char in _LOOKALIKES), "")
