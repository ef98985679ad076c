"""The masks of a secure sum, after Bonawitz et al. (2017).

Each pair of sites agrees on a secret by X25519, and expands it with AES to a mask that one adds and
the other subtracts. Integers wrap around, so the masks cancel exactly, in the sum of all and in no
other. If a site drops out, the others start again under a new nonce.

Its reply may still come, late, and the two sums would then give it away. So the first site adds one
more mask, the lock. Any of the sites can open that, and is asked to only once a sum is complete.
"""

import hmac
import secrets
from collections.abc import Mapping, Sequence

import numpy as np
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey, X25519PublicKey
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes

from fedapp.arrays import Array


class Masker:
    """One site's part. It keeps nothing from sum to sum, so a site may restart at any time."""

    def __init__(self, name: str, secret: bytes) -> None:
        self.name = name
        self.key = X25519PrivateKey.from_private_bytes(hmac.digest(secret, b"masks", "sha256"))
        self.public_key = self.key.public_key().public_bytes_raw()

    def mask(
        self, parts: Sequence[Array], nonce: bytes, keys: Mapping[str, bytes]
    ) -> dict[str, bytes]:
        """Mask vectors of int64 in place. The first site returns its lock, sealed for each."""
        for name, key in keys.items():
            if name != self.name:
                add_mask(parts, self._shared(key, b"mask" + nonce), 1 if self.name < name else -1)
        if self.name != min(keys):
            return {}
        add_mask(parts, lock := secrets.token_bytes(32), 1)
        return {name: xor(lock, self.seal(nonce, key)) for name, key in keys.items()}

    def seal(self, nonce: bytes, key: bytes) -> bytes:
        """What hides a lock between this site and the one with that key."""
        return self._shared(key, b"seal" + nonce)

    def _shared(self, key: bytes, purpose: bytes) -> bytes:
        secret = self.key.exchange(X25519PublicKey.from_public_bytes(key))
        return hmac.digest(secret, purpose, "sha256")


def add_mask(parts: Sequence[Array], seed: bytes, sign: int) -> None:
    stream = Cipher(algorithms.AES(seed), modes.CTR(bytes(16))).encryptor()
    for part in parts:
        mask = np.frombuffer(stream.update(bytes(part.nbytes)), "<i8")
        (np.add if sign > 0 else np.subtract)(part, mask, out=part)


def xor(one: bytes, other: bytes) -> bytes:
    return bytes(a ^ b for a, b in zip(one, other, strict=True))
