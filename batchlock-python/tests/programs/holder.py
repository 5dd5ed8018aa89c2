"""Takes a key, and exits with it held when a line of input comes."""

import sys

import batchlock

batchlock.Locker(sys.argv[1], lease=3600, response_timeout=3600).lock("a").__enter__()
print("holding", flush=True)
input()
