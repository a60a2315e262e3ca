"""The cards that a node has had. One that goes keeps its place, so that no other moves under a running job."""

from msgspec.structs import replace

from batchyard.daemon.slurmd.detection.detected import DetectedDevice, DetectorResult, DeviceScan

KnownDevices = dict[str, list[DetectedDevice]]  # by detector


def updated(census: KnownDevices, survey: DeviceScan) -> KnownDevices:
    return {detector: _merged(census.get(detector, []), finding) for detector, finding in survey.items()}


def renewed(census: KnownDevices, survey: DeviceScan) -> KnownDevices:
    """Only the cards that are there now, each in the position that it had."""

    def placed(card: DetectedDevice, known: list[DetectedDevice]) -> DetectedDevice:
        return replace(card, position=next((each.position for each in known if each.is_same(card)), None))

    return {
        detector: [placed(card, census.get(detector, [])) for card in cards]
        for detector, cards in updated({}, survey).items()
    }


def _merged(known: list[DetectedDevice], finding: DetectorResult) -> list[DetectedDevice]:
    new = [replace(card, first_index=card.device.index) for card in finding.cards]
    cards = []
    some_have_gone = False
    for card in known:
        if seen := next((each for each in new if each.is_same(card)), None):
            new.remove(seen)
            cards.append(replace(seen, first_index=card.first_index, position=card.position))
        else:
            some_have_gone = True
            cards.append(card.but(fault=finding.error or "it has vanished"))
    cards += new
    # A runtime may or may not count the card that has gone.
    return [card.named_by_uuid() for card in cards] if some_have_gone else cards
