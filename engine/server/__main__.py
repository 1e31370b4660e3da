"""The server as a child process. Its one argument is `serve`'s arguments, in JSON.

The API key comes through the environment, since any user of the machine can read a command line.
"""

import json
import logging
import os
import sys

from inferlab.engine import EngineOptions, SetupError, serve


def main(arguments: str) -> int:
    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s")
    logging.getLogger("inferlab").setLevel(logging.INFO)
    settings = json.loads(arguments)
    try:
        options = EngineOptions(**settings.pop("options"))
        serve(options=options, api_key=os.environ.get("INFERLAB_SERVER_KEY"), **settings)
    except SetupError as error:
        print(" ".join(str(error).split()), file=sys.stderr)
        return 2
    return 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1]))
