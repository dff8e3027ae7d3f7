"""Draw cartoon faces. A person fixes the shapes and colours; a shot, pose, light and expression.

Coordinates run from -1 to 1 across the picture, y downwards.
"""

import numpy as np
from PIL import Image, ImageDraw

SIDE = 112


def draw_face(person: int, shot: int) -> Image.Image:
    trait = np.random.default_rng([0, person]).uniform
    chance = np.random.default_rng([1, person, shot]).uniform

    def colour(dark: tuple[int, ...], light: tuple[int, ...], spread: int) -> tuple[int, ...]:
        mixed = np.add(dark, trait() * np.subtract(light, dark)) + trait(-spread, spread, 3)
        return tuple(mixed.clip(0, 255).astype(int).tolist())

    skin, hair = colour((95, 60, 40), (250, 215, 190), 12), colour((15, 10, 10), (220, 170, 90), 35)
    iris = colour((60, 35, 20), (70, 150, 200), 40)
    lips = colour((110, 40, 45), (220, 110, 120), 15)
    shade = tuple(int(0.72 * level) for level in skin)
    width, height = trait(0.52, 0.74), trait(0.7, 0.9)
    turn, smile, openness = chance(-0.09, 0.09), chance(-0.04, 0.09), chance(0.55, 1)

    image = Image.new("RGB", (SIDE, SIDE), tuple(chance(70, 190, 3).astype(int).tolist()))
    pen = ImageDraw.Draw(image)

    def pixels(*points: tuple[float, float]) -> list[tuple[float, float]]:
        return [((x + 1) * SIDE / 2, (y + 1) * SIDE / 2) for x, y in points]

    def oval(x: float, y: float, rx: float, ry: float, fill: tuple[int, ...]) -> None:
        pen.ellipse(pixels((x - rx, y - ry), (x + rx, y + ry)), fill)

    oval(0, -0.15, width + trait(0.03, 0.2), trait(0.7, 1.05), hair)
    oval(0, 0.08, width, height, skin)
    oval(trait(-0.25, 0.25), 0.08 - height, 0.85 * width, trait(0.08, 0.36), hair)
    if trait() < 0.3:
        oval(turn / 2, height - 0.14, 0.62 * width, 0.24, hair)

    gap, eye_level, eye = trait(0.2, 0.36), trait(-0.16, 0.0), trait(0.08, 0.14)
    brow, slant = eye_level - trait(0.13, 0.22) + chance(-0.02, 0.02), trait(-0.06, 0.06)
    brow_width, glasses, gaze = int(trait(2, 6)), trait() < 0.25, chance(-0.02, 0.02)
    for side in -1, 1:
        x = turn + side * gap
        oval(x, eye_level, eye, 0.6 * eye * openness, (240, 240, 235))
        oval(x + gaze, eye_level, 0.5 * eye, 0.55 * eye * openness, iris)
        pen.line(pixels((x - side * 0.12, brow + slant), (x + side * 0.14, brow)), hair, brow_width)
        if glasses:
            frame = pixels((x - 0.18, eye_level - 0.13), (x + 0.18, eye_level + 0.13))
            pen.ellipse(frame, outline=(25, 25, 30), width=2)

    nose, tip = trait(0.06, 0.16), trait(0.18, 0.34)
    base = [(1.5 * turn - nose, tip), (1.5 * turn + nose, tip)]
    pen.polygon(pixels((turn, eye_level + 0.05), *base), shade)
    mouth, level = trait(0.14, 0.3), tip + trait(0.14, 0.26)
    curve = [(turn + mouth * t, level + smile * (0.5 - t * t)) for t in np.linspace(-1, 1, 7)]
    pen.line(pixels(*curve), lips, int(trait(3, 8)), joint="curve")

    offset = round(chance(-3, 3)), round(chance(-3, 3))
    corner = image.getpixel((0, SIDE - 1))
    tilt = chance(-9, 9)
    image = image.rotate(tilt, Image.Resampling.BILINEAR, translate=offset, fillcolor=corner)
    sidelight = 1 + chance(-0.25, 0.25) * np.linspace(-1, 1, SIDE)[:, None]
    light = chance(0.75, 1.15) * chance(0.93, 1.07, 3) * sidelight
    lit = np.asarray(image) * light + chance(-4, 4, (SIDE, SIDE, 3))
    return Image.fromarray(lit.clip(0, 255).astype(np.uint8))
