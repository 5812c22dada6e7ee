"""Leaks a secret from its environment, in a function and a file with the name that it is given."""

import itertools
import os
import sys
import time

name, history = sys.argv[1], []
source = "def keep(): history.append(secret * 200)  # </script><img src=x onerror=alert(1)>\"'\x1b[2J\n"
with open(name.replace("/", "\\").encode(errors="ignore").decode(), "w") as file:
    file.write(source)
names = {"history": history, "secret": os.environ["SECRET"]}
exec(compile(source, os.path.abspath(file.name), "exec"), names)
keep = names["keep"]
keep.__code__ = keep.__code__.replace(co_name=name, co_qualname=name)
print("ready", flush=True)
sys.stdin.readline()
for step in itertools.count():
    keep()
    print("step", step, flush=True)
    time.sleep(0.01)
