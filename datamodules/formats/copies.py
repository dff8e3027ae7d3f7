# FORWARD
from bioveil.datamodules.formats.image_set import shared_images


class Copies:  # the palm DataModule is moving to shared_images
    def shared(self, faces, others):  # type: ignore[no-untyped-def]
        return range(shared_images(faces, others))
