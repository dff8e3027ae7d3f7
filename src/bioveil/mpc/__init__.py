"""Secure 1:N matching on CrypTen, between a client, a server and a dealer."""

from bioveil.mpc.client import Client, LocalSession, connect

__all__ = ["Client", "LocalSession", "connect"]
