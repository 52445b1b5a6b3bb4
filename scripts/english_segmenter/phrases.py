"""Generates phrases that treebanks have too few of: abbreviations, citations, identifiers and numbers.

In a phrase, a space separates tokens and `|` joins two tokens without one. The tokens follow UD English EWT.
"""

import random
import re
import string
from collections.abc import Mapping, Sequence

ALTERNATIVES = {
    "title": "Mr. Mrs. Ms. Dr. Drs. Prof. Profs. Rev. Fr. Sr. St. Hon. Pres. Gov. Sen. Rep. Amb. Gen. Col. Maj. Capt. "
    "Lt. Sgt. Cpl. Pvt. Adm. Cmdr. Brig. Det. Insp. Supt. Messrs. Mme. Mlle. Msgr. Mx. Atty. Mt. Ft. Ste. Asst. Assoc.",
    "suffix": "Jr. Sr. Esq. Ph.D. M.D. Inc. Inc. Ltd. Co. Co. Corp. Bros. Assn. Univ. Inst. Dept. Ave. St. Blvd. Rd. "
    "Hwy. L.P. S.A. N.V. L.L.C. Pty. Mfg. Intl.",
    "acronym": "U.S. U.S. U.S. U.K. U.N. U.S.A. E.U. D.C. N.Y. L.A. U.S.S.R. B.A. M.A. B.S. M.Sc. Ph.D. F.B.I. N.J.",
    "state": "Calif. Fla. Mass. Conn. Ill. Pa. Va. Md. Mich. Minn. Ariz. Colo. Ga. Ky. Tenn. Tex. Wis. Okla. Ont. Ala.",
    "label": "Fig. Fig. Figs. fig. figs. Eq. Eqs. eq. Eqn. Tab. Tbl. Sec. Sect. sec. Ch. ch. Chap. chap. Vol. vol. "
    "vols. No. No. no. Nos. nos. p. p. pp. pp. para. Para. Art. art. Ref. ref. Refs. refs. App. Alg. Thm. Lem. Def. "
    "Prop. Cor. Ex. Exp. Suppl. Pt. pt. Rm. Apt. Ste. Ext. ext. Tel. tel. Op. op. v. ver. Rev. ed. col. l. ll. n. "
    "cl. Reg.",
    "about": "approx. approx. Approx. appr. ca. c. est. max. min. avg. abt. incl. excl. b. d. fl. r.",
    "month": "Jan. Feb. Mar. Apr. Jun. Jul. Aug. Sep. Sept. Oct. Nov. Dec.",
    "weekday": "Mon. Tue. Tues. Wed. Thu. Thurs. Fri. Sat. Sun.",
    "unit": "lb. lbs. oz. ft. yd. mi. sq. qt. gal. tsp. tbsp. hr. hrs. min. mins. sec. yr. yrs. mo. wk. wks. pp. pcs. "
    "deg. vols. B.C. A.D. B.C.E. m.p.h. r.p.m.",
    "meridiem": "a.m. p.m. a.m. p.m. A.M. P.M.",
    "connective": "e.g. e.g. i.e. i.e. cf. viz. esp. incl. a.k.a. resp. w.r.t. eg. ie. vs.",
    "noun": "dept. govt. misc. mgmt. acct. approx. sp. spp. var. subsp. ed. eds. conc. temp. mol. wt. vol. avg. max. "
    "min. elec. pt. appt. intl. natl. i.v. i.p. s.c. p.o. b.i.d. q.d. s.d. s.e.m. a.e. i.i.d. w.l.o.g. s.t. ibid.",
    "journal": "J. Am. Int. Proc. Natl. Acad. Sci. Biol. Chem. Phys. Rev. Lett. Med. Mol. Res. Soc. Trans. Comput. "
    "Appl. Math. Eng. Clin. Exp. Ann. Eur. Br. Stat. Psychol. Econ. Ling. Assoc. Conf. Symp. Nat. Genet. Cir. "
    "Supp. Ct.",
    "domain": "com org net edu gov io co.uk de ac.uk ai",
    "extension": "pdf txt py csv html json docx png tar.gz js",
    "emoticon": ":) :-) :( ;) :D :P <3 :-( ;-)",
}

# Each template replaces one word with the given UPOS tag. `{x}` is drawn from ALTERNATIVES or from a generator.
TEMPLATES_BY_TAG = {
    "PROPN": (
        *["{title} {name}"] * 5,
        *("{title} {title} {name}", "{title} {initial} {name}", "{initial} {name}", "{initial} {initial} {name}"),
        *("{name} {initial} {name}", "{name} {initial} {name}", "{initials} {name}", "{name} {initial}"),
        *("{name} {suffix}", "{name} {suffix}", "{name} {name}|, {suffix}", "{name} & Co.", "{name}|, {state}"),
        *("{name} {suffix} (|{name}|)", "the {acronym}", "the {acronym}", "the {acronym} {name}", "{acronym} {word}"),
        *("{name} v. {name}", "{name} vs. {name}", "{initial} {word}", "{name} et al.", "{name} et al."),
        *("{name} et al. (|{year}|)", "{name} et al. [|{number}|]", "{name} et al. {year}", "{name} et al.|, {year}|,"),
        *("{journal} {journal} {journal} {number}|, {number} (|{year}|)", "{number} U.S.C. \u00a7 {number}"),
        *("{word}.{domain}", "{word}.{domain}/{word}", "{word}_{word}.{extension}", "{name}.{extension}", "@{name}"),
        *("@{word}_{word}", "#{word}", "https://{word}.{domain}/{word}", "{word}@{word}.{domain}", "Yahoo!"),
        *("doi|:|10.{year}/{word}.{number}", "arXiv|:|{year}.{year}v{digit}", "{han}"),
    ),
    "NUM": (
        *["{label} {number}"] * 4,
        *("{label} {number}|-|{number}", "{label} {digit}.{digit}", "{label} (|{number}|)", "{label} {roman}"),
        *("{label} S{digit}", "{label} {digit}{letter}", "{about} {number}", "{about} {number}", "{about} $|{number}"),
        *("{month} {number}", "{month} {number}|, {year}", "{number} {month} {year}", "{weekday} {month} {number}"),
        *("{number} {unit}", "{number} {unit}", "{digit} {meridiem}", "{digit}:{digit}0 {meridiem}"),
        *("{digit} {meridiem} {weekday}", "{digit} {meridiem} EST", "v{digit}.{digit}.{number}", "{digit}.{number}"),
        *("{number}.{number}.{digit}.{number}", "{number}", "{year}", "{Truncated} {number}"),
    ),
    "NOUN": (
        *("{word} (|{name} et al.|, {year}|)", "{word} (|{name} et al. {year}|; {name} and {name} {year}|)"),
        *("{word} (|{label} {number}|)", "{word} (|see {label} {digit}{letter}|)", "{word} (|{about} {number}|)"),
        *("{word} (|{name} {year}|, {label} {number}|)", "{word} (|{connective} {name}|)", "{word} [|{number}|]"),
        *("{word} (|{connective}|, {word}|)", "{word}|, {connective} {word}", "{word}|, {connective} {name}"),
        *("{word}|, {connective} the {word}", "{word}|, {word}|, etc.", "{word} (|{word}|, etc.|)", "{noun}"),
        *("{noun} {word}", "{word} (|{name}|, {initial}|, & {name}|, {initial} {initial} {year}|)"),
        *("{word} (|{word}|!|)", "{word} (|{word}|?|)", "{word} {emoticon}"),
        *("{word} {capital}", "{truncated} {word}", "{word} (|{truncated} {number}|)", "{word} {number} {unit}"),
    ),
}


class PhraseGenerator:
    """Fills templates at random.

    Args:
        rng: The source of randomness.
        words_by_slot: Real proper nouns under `name`, and real common nouns under `word`.
    """

    def __init__(self, rng: random.Random, words_by_slot: Mapping[str, Sequence[str]]) -> None:
        self.rng = rng
        self.choices: dict[str, Sequence[str]] = {slot: values.split() for slot, values in ALTERNATIVES.items()}
        self.choices |= words_by_slot
        self.choices |= {
            "digit": string.digits[1:],
            "letter": "abcdABCD",
            "number": [str(number) for number in (*range(1, 30), *range(1, 10), *range(30, 250, 17))],
            "year": [str(year) for year in range(1850, 2030)],
            "roman": ["II", "III", "IV", "VI", "ii", "iv", "xii"],
            "capital": string.ascii_uppercase,
            # Stand-ins for the abbreviations that ALTERNATIVES lacks.
            "truncated": sorted(
                {f"{word[:4].rstrip('aeiouy')}." for word in words_by_slot["word"] if word[6:]} - {"."}
            ),
            "initial": [f"{letter}." for letter in string.ascii_uppercase],
        }

    def fill_template(self, template: str) -> str:
        return re.sub(r"\{(\w+)\}", lambda match: self._fill_slot(match[1]), template)

    def _fill_slot(self, slot: str) -> str:
        if slot == "initials":
            return self.fill_template("{initial}{initial}")
        if slot == "Truncated":
            return self._fill_slot("truncated").capitalize()
        if slot == "han":
            return "".join(chr(self.rng.randrange(0x4E00, 0x9FA5)) for _ in range(self.rng.randint(1, 6)))
        return self.rng.choice(self.choices[slot])
