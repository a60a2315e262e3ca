"""The one hash function, for the names of sockets and stored blobs, and for deriving keys."""

# On a FIPS host, hashlib's BLAKE2 is OpenSSL's, which is disabled and takes no digest size. Importing hashlib would
# also load OpenSSL into every command.
from _blake2 import blake2b


def digest(data: bytes, size: int, purpose: bytes = b"") -> bytes:
    """Stores and running daemons depend on these values, so the function can never change."""
    return blake2b(data, digest_size=size, person=purpose, usedforsecurity=False).digest()
