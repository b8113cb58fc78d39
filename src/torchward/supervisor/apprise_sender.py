"""Sends one message through Apprise. `notify.py` runs this file as a script, so that a slow server can be cut off.

Standard input is JSON with `url`, and the `message` unless the URL is only to be checked. The URL is a secret, so it
is on no command line, and nothing is printed.
"""

import json
import sys

NOT_DELIVERED, NOT_INSTALLED, BAD_URL = 3, 4, 5


def main() -> int:
    try:
        import apprise
    except ImportError:
        return NOT_INSTALLED
    request, services = json.load(sys.stdin), apprise.Apprise()
    if not services.add(request["url"]):
        return BAD_URL
    if "message" in request and not services.notify(**request["message"], body_format=apprise.NotifyFormat.TEXT):
        return NOT_DELIVERED
    return 0


if __name__ == "__main__":
    sys.exit(main())
