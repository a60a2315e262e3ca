"""The exception by which a command, or a library beneath it, reports a problem to the user."""


class Failure(Exception):
    """Ends a command with one `PROGRAM: LEVEL: ...` line for each text, and a non-zero status."""

    def __init__(self, *lines: str, status: int = 1, level: str = "error") -> None:
        super().__init__(*lines)
        self.lines = [line for line in lines if line]
        self.status = status
        self.level = level
