"""The consortium's certificate authority, the server's certificate and the sites' keys, as PEM."""

import ipaddress
from collections.abc import Iterable
from datetime import UTC, datetime, timedelta

from cryptography import x509
from cryptography.exceptions import UnsupportedAlgorithm
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

from fedapp.errors import FedappError

AUTHORITY_DAYS, SERVER_DAYS = 3650, 397
PEM = serialization.Encoding.PEM


def new_key() -> str:
    key = ec.generate_private_key(ec.SECP384R1())
    return key.private_bytes(
        PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
    ).decode()


def private_key(pem: str) -> ec.EllipticCurvePrivateKey:
    try:
        key = serialization.load_pem_private_key(pem.encode(), None)
    except (ValueError, TypeError, UnsupportedAlgorithm):
        key = None
    if not isinstance(key, ec.EllipticCurvePrivateKey):
        raise FedappError("That is no private key from `fedapp keygen` or a kit.")
    return key


def public_half(pem: str) -> str:
    return _public_pem(private_key(pem).public_key())


def checked_public_key(content: bytes) -> str:
    """The key in the one spelling by which Flower recognises a node."""
    try:
        key = serialization.load_pem_public_key(content)
    except (ValueError, UnsupportedAlgorithm):
        key = None
    if not (isinstance(key, ec.EllipticCurvePublicKey) and isinstance(key.curve, ec.SECP384R1)):
        raise FedappError("That is no public key from `fedapp keygen`. Its file ends in .pub.")
    return _public_pem(key)


def authority_certificate(key: str) -> str:
    usage = x509.KeyUsage(
        digital_signature=False, content_commitment=False, key_encipherment=False,
        data_encipherment=False, key_agreement=False, key_cert_sign=True, crl_sign=True,
        encipher_only=False, decipher_only=False,
    )  # fmt: skip
    return _certificate(
        "fedapp authority", key, key, AUTHORITY_DAYS, [x509.BasicConstraints(True, 0), usage]
    )


def server_certificate(
    key: str, authority_key: str, hosts: Iterable[str], days: int = SERVER_DAYS
) -> str:
    extensions = [
        x509.BasicConstraints(False, None),
        x509.ExtendedKeyUsage([x509.oid.ExtendedKeyUsageOID.SERVER_AUTH]),
        x509.SubjectAlternativeName(map(_alternative_name, dict.fromkeys(hosts))),
    ]
    return _certificate("fedapp coordinator", key, authority_key, days, extensions)


def is_certificate(pem: str) -> bool:
    try:
        x509.load_pem_x509_certificate(pem.encode())
    except ValueError:
        return False
    return True


def expiry(certificate: bytes) -> datetime:
    return x509.load_pem_x509_certificate(certificate).not_valid_after_utc


def _public_pem(key: ec.EllipticCurvePublicKey) -> str:
    return key.public_bytes(PEM, serialization.PublicFormat.SubjectPublicKeyInfo).decode()


def _alternative_name(host: str) -> x509.GeneralName:
    try:
        return x509.IPAddress(ipaddress.ip_address(host))
    except ValueError:
        return x509.DNSName(host.encode("idna").decode())


def _certificate(
    subject: str, key: str, authority_key: str, days: int, extensions: Iterable[x509.ExtensionType]
) -> str:
    def name(text: str) -> x509.Name:
        return x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, text)])

    signer = private_key(authority_key)
    public = private_key(key).public_key()
    now = datetime.now(UTC)
    builder = x509.CertificateBuilder(
        name("fedapp authority"), name(subject), public, x509.random_serial_number(),
        now - timedelta(days=2), now + timedelta(days=days),
    )  # fmt: skip
    identifiers = [
        x509.SubjectKeyIdentifier.from_public_key(public),
        x509.AuthorityKeyIdentifier.from_issuer_public_key(signer.public_key()),
    ]
    for extension in [*extensions, *identifiers]:
        builder = builder.add_extension(
            extension, isinstance(extension, x509.BasicConstraints | x509.KeyUsage)
        )
    return builder.sign(signer, hashes.SHA384()).public_bytes(PEM).decode()
