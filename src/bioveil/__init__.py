"""Privacy-preserving biometrics on PyTorch Lightning. `bioveil.api` is the way in from Python."""

__version__ = "0.3.0"
