"""Fixed work for cost.py: each line of input is a number of orders to price."""

import json
import sys

print("ready", flush=True)
for orders in sys.stdin:
    for number in range(int(orders)):
        json.loads(json.dumps([{"item": f"item {i}", "count": i % 7} for i in range(number, number + 50)]))
    print("done", flush=True)
