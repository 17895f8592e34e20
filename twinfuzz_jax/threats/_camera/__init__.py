"""What a camera does to an image. Each file holds some kinds of change.

The levels of those that Hendrycks and Dietterich define follow their "Benchmarking
Neural Network Robustness to Common Corruptions and Perturbations", 2019: CIFAR-10-C's
for small images, and else ImageNet-C's.
"""

from twinfuzz_jax.threats._camera import _blur, _encoding, _light, _noise, _placement

KINDS = {
  kind.name: kind
  for kind in (
    *(_noise.NOISE, _noise.SHOT_NOISE, _noise.IMPULSE_NOISE),
    *(_blur.BLUR, _blur.MOTION_BLUR),
    *(_light.BRIGHTNESS, _light.CONTRAST, _light.FOG, _light.LOW_LIGHT, _light.COLOUR),
    *(_encoding.PIXELATE, _encoding.JPEG),
    *(_placement.SHIFT, _placement.ZOOM, _placement.OCCLUSION),
  )
}
