"""English stemming: the Snowball stemmer, preceded by a lookup of irregular forms."""

from functools import lru_cache

import snowballstemmer

# Comma-separated paradigms, each with its base form first.
_IRREGULAR_FORMS = """
be am is are was were been being, have has had having, do does did done, go goes went gone, arise arose arisen,
bear bore born borne, beat beaten, become became, begin began begun, bend bent, bite bit bitten, blow blew blown,
break broke broken, bring brought, build built, burn burnt, buy bought, catch caught, choose chose chosen, come came,
deal dealt, dig dug, draw drew drawn, dream dreamt, drink drank drunk, drive drove driven, eat ate eaten,
fall fell fallen, feed fed, feel felt, fight fought, find found, flee fled, fly flew flown, forbid forbade forbidden,
forget forgot forgotten, forgive forgave forgiven, freeze froze frozen, get got gotten, give gave given,
grow grew grown, hang hung, hear heard, hide hid hidden, hold held, keep kept, know knew known, lay laid, lead led,
learn learnt, leave left, lend lent, lie lain lying, light lit, lose lost, make made, mean meant, meet met,
mistake mistook mistaken, pay paid, ride rode ridden, ring rang rung, rise rose risen, run ran, say said, see saw seen,
seek sought, sell sold, send sent, shake shook shaken, shine shone, shoot shot, show shown, sing sang sung,
sink sank sunk, sit sat, sleep slept, speak spoke spoken, spend spent, stand stood, steal stole stolen, stick stuck,
strike struck, swear swore sworn, sweep swept, swim swam swum, take took taken, teach taught, tear tore torn,
tell told, think thought, throw threw thrown, understand understood, wake woke woken, wear wore worn, win won,
write wrote written, good better best well, bad worse worst, child children, man men, woman women, foot feet
"""
_BASE_FORMS = {form: forms[0] for forms in map(str.split, _IRREGULAR_FORMS.split(",")) for form in forms}
_STEMMER = snowballstemmer.stemmer("english")


@lru_cache(100_000)
def stem_word(word: str) -> str:
    """Return the lower-case stem of `word`, which all its inflected forms share."""
    return _STEMMER.stemWord(_BASE_FORMS.get(word.lower(), word.lower()))
