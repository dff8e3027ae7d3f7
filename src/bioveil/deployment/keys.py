# FORWARD
from bioveil.calibration import CALIBRATION_IMAGES, exceeded_by, threshold  # noqa
from bioveil.protection import draw_key as draw, protect

__all__ = ["CALIBRATION_IMAGES", "draw", "exceeded_by", "protect", "threshold"]
