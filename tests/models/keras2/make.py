"""Writes model.h5, with what Keras 3 cannot read by itself. Needs TensorFlow 2.15.

The file also holds two images and Keras 2's probabilities for them.
"""

import pathlib

import h5py
import numpy as np
from tensorflow import keras

L = keras.layers
SHAPE = (8, 8, 3)
keras.utils.set_random_seed(0)

x = keras.Input(SHAPE)
y = L.BatchNormalization(trainable=False)(L.Conv2D(4, 3, name="stem/conv")(x))
y = L.LeakyReLU(0.1)(L.SeparableConv2D(4, 3)(L.DepthwiseConv2D(3)(y)))
base = keras.Sequential([keras.Model(x, y), L.SpatialDropout2D(0.1)])

x = keras.Input((4, 4))
attention = keras.Model(x, x + L.MultiHeadAttention(2, 2)(x, x))

x = keras.Input(SHAPE)
y = attention(L.Reshape((4, 4))(base((x - [0.1, 0.2, 0.3]) / 0.5)))
y = (2 * y + 1) * y - y
model = keras.Model(x, L.Dense(3, "softmax")(L.Flatten()(y)))
model.set_weights([w + 0.05 * np.random.random(w.shape) for w in model.get_weights()])

path = pathlib.Path(__file__).with_name("model.h5")
model.save(path)
with h5py.File(path, "r+") as file:
  file["images"] = images = np.random.random((2, *SHAPE)).astype(np.float32)
  file["probabilities"] = model(images, training=False).numpy()
