"""A Flask storefront, served by gunicorn."""

import hashlib
import json
import os
import random
import re
import threading
import time
import urllib.request
from functools import lru_cache
from typing import Any

from flask import Flask, Response, g, request

WORDS = ["oak", "steel", "linen", "lamp", "chair", "table", "shelf", "rug", "blue", "green", "small", "large"]
PROMOTION = re.compile(r"(oak|steel|linen) \w+ \w+ (set|pack)")
Product = dict[str, Any]

app = Flask(__name__)
overrides: dict[str, str] = {}
metrics = {"requests": 0.0, "latency_ms": 0.0}


def get_setting(key: str, fallback: str = "0") -> str:
    return overrides.get(key) or os.environ.get(key.upper(), fallback)


class Catalog:
    def __init__(self) -> None:
        self.products = [self.create_product(product_id) for product_id in range(3000)]
        self.history: list[list[str]] = []
        self.meter_lock = threading.Lock()
        self.view_count = 0

    @staticmethod
    def create_product(product_id: int) -> Product:
        name, description = (" ".join(random.choices(WORDS, k=count)) for count in (3, 30))
        return {"id": product_id, "name": name, "description": description, "cents": random.randrange(500, 50000)}

    def apply_promotions(self, product: Product) -> int:
        price: int = product["cents"]
        for _ in range(int(get_setting("active_promotions", "8"))):
            if PROMOTION.search(product["description"]):
                price = price * 95 // 100
        return price

    def record_usage(self) -> None:
        with self.meter_lock:
            self.view_count += 1
            if commit_delay := int(get_setting("audit_commit_delay_ms")):
                time.sleep(commit_delay / 1000)

    def remember_view(self, product: Product) -> None:
        if history_kib := int(get_setting("price_history_kib")):
            self.history.append([product["name"].ljust(975) for _ in range(history_kib)])

    def search(self, query: str) -> list[Product]:
        matches = [product for product in self.products if query in product["name"]]
        return sorted(matches, key=lambda product: product["cents"])[:10]


class AccountBook:
    def __init__(self) -> None:
        self.balance_lock, self.journal_lock = threading.Lock(), threading.Lock()
        self.balances: dict[int, int] = {}
        self.journal: list[int] = []

    def transfer(self, account_id: int, amount: int) -> int:
        with self.balance_lock:
            self.balances[account_id] = self.balances.get(account_id, 0) + amount
            with self.journal_lock:
                self.journal.append(account_id)
            return self.balances[account_id]

    def reconcile(self) -> None:
        with self.journal_lock:
            if window := int(get_setting("settlement_window_ms")):
                time.sleep(window / 1000)
                with self.balance_lock:
                    for account_id in self.journal:
                        self.balances.pop(account_id, None)
            self.journal.clear()

    def run_reconciliation(self) -> None:
        while True:
            self.reconcile()
            time.sleep(0.4)


catalog, accounts = Catalog(), AccountBook()
threading.Thread(target=accounts.run_reconciliation, name="reconciliation", daemon=True).start()


@lru_cache(maxsize=2000)
def list_related(name: str) -> list[Product]:
    return [product for product in catalog.products if product["name"] == name]


def fetch_stock(product_id: int) -> Any:
    url = f"http://{get_setting('inventory_address')}/stock/{product_id}?client={get_setting('host_name')}"
    with urllib.request.urlopen(url, timeout=5) as response:
        return json.load(response)


@app.before_request
def start_timer() -> None:
    g.start = time.monotonic()


@app.after_request
def record_request(response: Response) -> Response:
    metrics["requests"] += 1
    metrics["latency_ms"] += (time.monotonic() - g.start) * 1000
    return response


@app.get("/products/<int:product_id>")
def get_product(product_id: int) -> Product:
    product = catalog.products[product_id % len(catalog.products)]
    catalog.record_usage()
    catalog.remember_view(product)
    price = catalog.apply_promotions(product)
    return product | {"price": price, "stock": fetch_stock(product_id), "related": list_related(product["name"])}


@app.get("/search")
def search_products() -> list[Product]:
    return catalog.search(request.args["q"])


@app.post("/carts/<int:cart_id>/checkout")
def check_out(cart_id: int) -> str:
    return hashlib.pbkdf2_hmac("sha256", str(cart_id).encode(), b"receipt", 500).hex()


@app.post("/accounts/<int:account_id>/transfers")
def create_transfer(account_id: int) -> str:
    return str(accounts.transfer(account_id, 5))


@app.post("/admin/settings")
def replace_settings() -> str:
    global overrides
    overrides = request.args.to_dict()
    return "{}"


@app.get("/admin/metrics")
def get_metrics() -> dict[str, float]:
    return metrics
