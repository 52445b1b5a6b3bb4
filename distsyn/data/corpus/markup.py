"""Removes the markup of WikiExtractor, SGML newswire and WikiText. Each result has one paragraph per line."""

import html
import re

_TAG = re.compile(r"</?[A-Za-z][\w:-]*(?:\s+[\w:-]+\s*=[^<>]*)?\s*/?>|<!--[^<>]*-->")
_WIKI_MARKUP = re.compile(r"<ref\b[^<>]*(?<!/)>[^<>\n]*</ref>|__[A-Z]{3,}__|\b(?:Section|BULLET)::::|\[\[|\]\]")
_BLOCK_TAG = re.compile(r"</?(?:br|p|li|h\d|headline|dateline|text)\b[^<>]*>", re.IGNORECASE)
_NEWSWIRE_ELEMENT = re.compile(r"<(headline|text)>(.*?)(?:</\1>|\Z)", re.IGNORECASE | re.DOTALL)
_ENTITY = re.compile(r"&#?\w+;")


def clean_wikiextractor_text(text: str) -> str:
    """Remove the tags and references that WikiExtractor leaves escaped in an article."""
    text = _unescape_entities(text)
    text = _WIKI_MARKUP.sub("", text)
    text = _BLOCK_TAG.sub("\n", text)
    # The entities that accompany escaped tags are escaped twice.
    return _unescape_entities(_TAG.sub("", text))


def clean_sgml(body: str) -> str:
    """Return the text of a `<doc>` element's `body`. For newswire, that is the headline and the unwrapped text."""
    elements = _NEWSWIRE_ELEMENT.findall(body)
    if not elements:
        return clean_wikiextractor_text(body.removeprefix("\n"))
    paragraphs = []
    for _, content in elements:
        for block in _BLOCK_TAG.split(content):
            for paragraph in re.split(r"\n\s*\n", block):
                words = _unescape_entities(_TAG.sub("", paragraph)).split()
                if words:
                    paragraphs.append(" ".join(words))
    return "\n".join(paragraphs)


def clean_wikitext(text: str) -> str:
    """Remove WikiText's heading marks and `@-@` escapes, and replace `<unk>` with `UNK`."""
    text = re.sub(r"(?m)^ ?(?:= )+(.*?)(?: =)+ ?$", r"\1", text)
    return re.sub(r" @([-,.])@ ", r"\1", text).replace("<unk>", "UNK")


def _unescape_entities(text: str) -> str:
    """Unescape terminated entities only. `html.unescape` alone would decode the "&para" in "a&parameter"."""
    return _ENTITY.sub(lambda entity: html.unescape(entity[0]), text)
