"""What the stand-ins share: a Windows process to act through, and ways to refuse."""

import struct


class Refusal(Exception):
    """What the real tool refuses too."""

    def __init__(self, text, code=1):
        super().__init__(text)
        self.code = code


def need(condition, text, code=1):
    if not condition:
        raise Refusal(text, code)


def flags(words, known):
    """Parses /name, /name:value and /name=value into lists. An unknown name is the caller's bug."""
    found = {}
    for word in words:
        name, _, value = word.replace("=", ":", word.startswith("/LogFile=")).partition(":")
        assert name[:1] == "/" and name[1:].lower() in known.split(), f"unknown option {word}"
        found.setdefault(name[1:].lower(), []).append(value)
    return found


def block(variables):
    return "".join(f"{name}={value}\0" for name, value in variables.items())


class Process:
    """A running copy of relay.c."""

    def __init__(self, socket, stream):
        self.socket, self.stream = socket, stream
        pid, variables, self.path, *self.words = self.receive()
        self.pid = int(pid)
        pairs = (line.partition("=") for line in variables.split("\0"))
        self.variables = {name.upper(): value for name, _, value in pairs if name}
        self.name = self.path.rsplit("\\", 1)[1].lower().removesuffix(".exe")

    def receive(self):
        def number():
            data = self.stream.read(4)
            if len(data) < 4:
                raise ConnectionError("the process has gone")
            return struct.unpack("<i", data)[0]

        return [self.stream.read(number()).decode("utf-16-le") for _ in range(number())]

    def send(self, *words):
        encoded = [str(word).encode("utf-16-le") for word in words]
        parts = [struct.pack("<i", len(word)) + word for word in encoded]
        self.socket.sendall(struct.pack("<i", len(words)) + b"".join(parts))

    def ask(self, *words):
        self.send(*words)
        return self.receive()

    def wait_until_gone(self):
        try:
            self.stream.read()
        except OSError:
            pass
