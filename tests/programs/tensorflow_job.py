"""Runs a session in a loop, and keeps each result."""

import itertools
import time

import tensorflow.compat.v1 as tf

tf.disable_eager_execution()
product = tf.matmul(tf.random.normal((64, 64)), tf.random.normal((64, 64)))
history = []
with tf.Session() as session:
    for step in itertools.count():
        history.append(session.run(product).copy())  # leak
        time.sleep(0.01)
        print("ready" if step == 5 else f"step {step}", flush=True)
