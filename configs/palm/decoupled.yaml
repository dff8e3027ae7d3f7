# AdaptPFL's model on its own, with all images in one place.
model:
  class_path: bioveil.lightning_modules.DecoupledPalmprint
