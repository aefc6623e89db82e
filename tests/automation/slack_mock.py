"""A strict mock of one of Slack's incoming webhooks: slack_mock.py PORT [STATUS...].

It responds to the first requests with the given error statuses. `slack.json` has every request, and
the violation for which Slack would reject it. The mock accepts only the blocks that it can validate.
It is stricter than Slack in one respect: an unescaped control character is a violation.

The rules are from Slack's documentation:
  api.slack.com/reference/block-kit/blocks
  api.slack.com/changelog/2016-05-17-changes-to-errors-for-incoming-webhooks
  docs.slack.dev/apis/web-api/rate-limits
"""

import http.server
import json
import re
import sys
import time
from pathlib import Path

WEBHOOK_PATH = "/services/T000/B000/secret"
RETRY_AFTER_SECONDS = 3
MAX_BLOCK_COUNT = 50
MAX_MESSAGE_LENGTH = 40_000
MAX_TEXT_LENGTHS = {"header": 150, "section": 3000}
TEXT_OPTIONS = {"plain_text": "emoji", "mrkdwn": "verbatim"}
ERROR_BODIES = {403: "action_prohibited", 410: "channel_is_archived", 429: "rate_limited", 500: "rollup_error"}

pending_statuses = [int(status) for status in sys.argv[2:]]
requests = []


def require(condition, violation):
    if not condition:
        raise ValueError(violation)


def validate_fields(document, required_types, optional_types):
    require(isinstance(document, dict), f"{document!r} is not an object")
    require(required_types.keys() <= document.keys(), f"{document} needs the fields {list(required_types)}")
    for name, value in document.items():
        require(type(value) is (required_types | optional_types).get(name), f"the field {name} = {value!r} is invalid")


def validate_text(text, max_length, allows_links):
    require(1 <= len(text) <= max_length, f"a text has {len(text)} characters, not 1 to {max_length}")
    unlinked_text = re.sub(r"<https?://[^\s<>|]+(\|[^<>]+)?>", "", text) if allows_links else text
    require(not re.search(r"[<>]|&(?!amp;|lt;|gt;)", unlinked_text), f"{text!r} has an unescaped control character")


def validate_block(block):
    validate_fields(block, {"type": str, "text": dict}, {"block_id": str})
    require(block["type"] in MAX_TEXT_LENGTHS, f"the block type {block['type']} is unknown")
    require(len(block.get("block_id", "")) <= 255, "block_id has over 255 characters")
    text, text_type = block["text"], block["text"].get("type")
    require(text_type in TEXT_OPTIONS, f"the text type {text_type} is unknown")
    require(block["type"] != "header" or text_type == "plain_text", "a header must have plain_text")
    validate_fields(text, {"type": str, "text": str}, {TEXT_OPTIONS[text_type]: bool})
    validate_text(text["text"], MAX_TEXT_LENGTHS[block["type"]], allows_links=text_type == "mrkdwn")


def validate_message(message):
    # Notifications show `text` instead of the blocks.
    options = {"blocks": list, "mrkdwn": bool, "unfurl_links": bool, "unfurl_media": bool}
    validate_fields(message, {"text": str}, options)
    validate_text(message["text"], MAX_MESSAGE_LENGTH, allows_links=True)
    require(len(message.get("blocks", [])) <= MAX_BLOCK_COUNT, f"there are over {MAX_BLOCK_COUNT} blocks")
    for block in message.get("blocks", []):
        validate_block(block)


def save_requests():
    Path("slack.new").write_text(json.dumps(requests))
    Path("slack.new").replace("slack.json")


class Handler(http.server.BaseHTTPRequestHandler):
    def do_POST(self):
        content = self.rfile.read(int(self.headers["content-length"] or 0))
        request = {"seconds": time.monotonic(), "violation": None}
        try:
            require(self.path == WEBHOOK_PATH, f"the path {self.path} is unknown")
            require(self.headers.get_content_type() == "application/json", "the content type is not JSON")
            request["message"] = json.loads(content)
            validate_message(request["message"])
            status = pending_statuses.pop(0) if pending_statuses else 200
            body = "ok" if status == 200 else ERROR_BODIES[status]
        except ValueError as error:
            status, body, request["violation"] = 400, "invalid_payload", str(error)
        requests.append(request | {"status": status})
        save_requests()
        self.send_response(status)
        if status == 429:
            self.send_header("retry-after", str(RETRY_AFTER_SECONDS))
        self.send_header("content-length", str(len(body)))
        self.end_headers()
        self.wfile.write(body.encode())


server = http.server.HTTPServer(("127.0.0.1", int(sys.argv[1])), Handler)
save_requests()
server.serve_forever()
