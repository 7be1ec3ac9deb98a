"""A wait of over ten seconds inside the pool prints one line."""

import re
from concurrent.futures import ThreadPoolExecutor

from support import program

BUSY = """
import millpond
stream = millpond.new_stream("cpu")
array = millpond.empty(48 << 20, "uint8", stream=stream)
millpond.sleep({seconds}, stream)
del array
print(hex(stream.handle))
{then}
"""
REQUEST = "millpond.empty(48 << 20, 'uint8', device='cpu')"


def test_a_long_wait_says_what_it_waits_for_and_why(card):
    """The programs only sleep, so they run side by side."""
    holder = card.process(live=3000)
    patient = "from support.cards import *; assert not fits(2048)"
    limited = {"MILLPOND": "limit=64MiB", "RANK": "2"}
    programs = [
        (BUSY.format(seconds=11, then=REQUEST), limited),
        (BUSY.format(seconds=11, then="millpond.trim()"), {"MILLPOND": "visible=off"}),
        (patient, card.environment("patience=11")),
        (BUSY.format(seconds=8, then=f"{REQUEST}; __import__('time').sleep(3)"), limited),
        (BUSY.format(seconds=11, then="stream.synchronize()"), {}),
    ]
    with ThreadPoolExecutor(len(programs)) as threads:
        results = threads.map(lambda one: program(one[0], **one[1]), programs)
        request, trim, borrower, shorter, programs_own = results
    assert holder("held()") >= 3000

    def told(result):
        return re.sub(r"process \d+", "process N", result.stderr)

    assert told(request) == (
        "millpond: rank 2 (process N) has waited 10 s for the work queued on stream "
        f"{request.stdout.strip()}, because a request for 48.00 MiB on cpu needs the room.\n"
    )
    assert re.fullmatch(r"millpond: process N has waited 10 s .* a trim of cpu.*\n", told(trim))
    assert "other processes to free memory, because a request for 2.00 GiB" in told(borrower)
    assert told(borrower).count("\n") == 1
    assert told(shorter) == told(programs_own) == ""
