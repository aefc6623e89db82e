"""Serves three requests that fail. It is run under OpenTelemetry's agent."""

import flask

app = flask.Flask("shop")


@app.route("/pay/<int:order>")
def pay(order):
    raise KeyError(f"no card for order {order}")


@app.route("/split")
def split():
    return 1 / 0


for path in ("/pay/1", "/pay/2", "/split"):
    app.test_client().get(path, headers={"Cookie": "session=do-not-keep"})
