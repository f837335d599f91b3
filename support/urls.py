"""URLs as they may be shown or stored."""

import re

REMOVED = "<removed>"

_PUNCTUATION = ".,:;')"  # of the sentence around it
_URL = re.compile(r"""(?<![\w+.-])([A-Za-z][\w+.-]*+://)(?:([^\s/"]+)@)?([^\s?"]*+)(\?[^\s"]++)?""")


def without_credentials(text: str) -> str:
    """Each URL in the text loses its password and its query, where any field may be a signature."""

    def cleaned(url: re.Match[str]) -> str:
        scheme, user, path, query = url.groups("")
        if user and (":" in user or scheme.lower().startswith("http")):  # elsewhere it names a container
            user = REMOVED
        if "=" in query:  # or the mark belongs to a glob
            query = f"?{REMOVED}{query[len(query.rstrip(_PUNCTUATION)) :]}"
        return f"{scheme}{user and f'{user}@'}{path}{query}"

    return _URL.sub(cleaned, text) if "://" in text else text
