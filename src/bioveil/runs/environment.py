# FORWARD
from bioveil.results.environment import best_device, driver, environment, hardware, output_of, why_no_gpu  # noqa
