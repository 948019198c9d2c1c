"""traffic.py URL CLIENTS: calls URL until standard input ends, then prints a count by status."""

import json
import sys
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import requests

url, clients = sys.argv[1], int(sys.argv[2])
done = threading.Event()


def call(number: int) -> Counter[int]:
    statuses: Counter[int] = Counter()
    with requests.Session() as session:
        while not done.wait(0.01):
            statuses[session.get(url, headers={"X-Client": str(number)}).status_code] += 1
    return statuses


with ThreadPoolExecutor(clients) as pool:
    counts = pool.map(call, range(clients))
    sys.stdin.read()
    done.set()
    print(json.dumps(sum(counts, Counter[int]())))
