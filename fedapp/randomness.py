"""All randomness: seeded, so that a run repeats on any engine, or secret, for privacy."""

import hashlib
import secrets

import numpy as np


def generator(seed: int, *purpose: str | int) -> np.random.Generator:
    """A generator that depends on the seed and the purpose, such as a site and a cycle, alone."""
    digest = hashlib.blake2b(repr((seed, *purpose)).encode(), digest_size=16).digest()
    return np.random.default_rng(int.from_bytes(digest))


def secret_generator() -> np.random.Generator:
    """For privacy's noise and sampling: AES in counter mode, under a key that is never stored."""
    from randomgen import AESCounter

    return np.random.Generator(AESCounter(key=secrets.randbits(128)))
