"""Batched image encoders as kornia modules: block DCT, frequency fusion, LBP and DLBP."""

from bioveil.transforms.dct import BlockDCT, block_dct
from bioveil.transforms.encoder import ROWS, Encoder
from bioveil.transforms.lbp import DLBP, LBP

__all__ = ["DLBP", "LBP", "ROWS", "BlockDCT", "Encoder", "block_dct"]
