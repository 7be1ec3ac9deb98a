"""Reading what `run --leaks` prints."""

import re

ROW = re.compile(r"(?m)^ +([\d.]+) (\w+)/(s|min|h)  (.*)")


def findings(text):
    return [row[4] for row in ROW.finditer(text)]


def bytes_per_second(text):
    number, unit, span, _ = ROW.search(text).groups()
    return float(number) * 1024 ** "BKMGT".index(unit[0]) / {"s": 1, "min": 60, "h": 3600}[span]
