"""Trains a small Keras model eagerly. With `leak`, it keeps a tensor a step."""

import itertools
import sys

import tensorflow as tf

model = tf.keras.Sequential([tf.keras.layers.Dense(64, activation="relu"), tf.keras.layers.Dense(64)])
optimizer = tf.keras.optimizers.SGD(0.01)
history = []
for step in itertools.count():
    batch = tf.random.normal((32, 64))
    with tf.GradientTape() as tape:
        errors = tf.square(model(batch) - batch)
        loss = tf.reduce_mean(errors)
    optimizer.apply(tape.gradient(loss, model.trainable_variables), model.trainable_variables)
    history.append(tf.tile(errors, (2, 1)))  # leak
    if "leak" not in sys.argv:
        history.clear()
    print("ready" if step == 20 else f"step {step}", flush=True)
