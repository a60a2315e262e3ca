"""The cards that a node has had. One that goes keeps its place, so that no other moves under a running job."""

from msgspec.structs import replace

from batchyard.daemon.node.detection.card import Card, Finding, Survey

Census = dict[str, list[Card]]  # by detector


def updated(census: Census, survey: Survey) -> Census:
    return {detector: _merged(census.get(detector, []), finding) for detector, finding in survey.items()}


def _merged(known: list[Card], finding: Finding) -> list[Card]:
    seen = {card.key: replace(card, first_index=card.device.index) for card in finding.cards}
    some_have_gone = any(card.key not in seen for card in known)
    cards = [
        replace(seen.pop(card.key), first_index=card.first_index, position=card.position)
        if card.key in seen
        else card.but(fault=finding.error or "it has vanished")
        for card in known
    ]
    cards += seen.values()
    # A runtime may or may not count the card that has gone.
    return [card.named_by_uuid() for card in cards] if some_have_gone else cards
