"""Differential privacy, the membership audit, and the masks of a secure sum."""
