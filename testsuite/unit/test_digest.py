"""Digests stay what they were, and need nothing that a FIPS host refuses."""

import hashlib

from batchyard.conf import digest


def test_a_digest_is_the_blake2b_that_stores_and_daemons_have():
    assert digest.digest(b"script", 20) == hashlib.blake2b(b"script", digest_size=20).digest()
    assert digest.digest(b"key", 32, b"server") == hashlib.blake2b(b"key", digest_size=32, person=b"server").digest()


def test_a_digest_is_made_where_blake2_is_barred_from_security_uses(monkeypatch):
    def fips_blake2b(data, usedforsecurity=True, **options):
        if usedforsecurity:
            raise ValueError("_blake2 is not available in FIPS mode")
        return hashlib.blake2b(data, **options)

    monkeypatch.setattr(digest, "blake2b", fips_blake2b)
    assert len(digest.digest(b"/etc/slurm.conf", 12)) == 12
