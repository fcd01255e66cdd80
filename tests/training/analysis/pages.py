"""An HTML parser that collects a report's text, tags, URLs and table rows."""

from html.parser import HTMLParser


class ParsedPage(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.urls, self.rows, self._text_parts = set(), [], [], []
        self._is_in_cell = False
        self.feed(html)
        self.text = " ".join("".join(self._text_parts).split())

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.urls += [value for name, value in attributes if name in ("src", "href", "xlink:href")]
        if tag == "tr":
            self.rows.append([])
        elif tag in ("th", "td"):
            self.rows[-1].append("")
            self._is_in_cell = True
        elif tag == "small":
            self._is_in_cell = False

    def handle_endtag(self, tag):
        self._is_in_cell &= tag not in ("th", "td")

    def handle_data(self, data):
        self._text_parts.append(data)
        if self._is_in_cell:
            self.rows[-1][-1] += data.strip()

    def get_row(self, name):
        """Return the other cells of the first table row that starts with `name`."""
        return next(row[1:] for row in self.rows if row[0] == name)
