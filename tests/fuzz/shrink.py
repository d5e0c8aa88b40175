"""Makes a failing case smaller while it fails in the same way."""

import re
from dataclasses import replace

from fuzz.case import Statement
from fuzz.check import check


def shrink(case, place, outcome, run=check):
    """Returns the smallest case found, and its outcome."""
    while True:
        size, position = _size(case), 0
        while position < len(candidates := list(_candidates(case))):
            attempt = run(candidates[position], place, (outcome.plan,) if outcome.plan != "reference" else ())
            if attempt[:2] == outcome[:2]:
                case, outcome = candidates[position], attempt
            else:
                position += 1
        if _size(case) >= size:
            return case, outcome


def _size(case):
    return len(case.source) + len(case.plain) + len(case.tuned)


def _candidates(case):
    for body in _smaller_blocks(case.body):
        candidate = _without_unused(replace(case, body=body))
        if _names_are_bound(candidate):
            yield candidate
    for plan in ("plain", "tuned"):
        fields = getattr(case, plan)
        for dropped in fields:
            yield replace(case, **{plan: {name: value for name, value in fields.items() if name != dropped}})


def _smaller_blocks(block):
    """Last statements first, since dropping a use frees all that led to it."""
    for position, statement in reversed(list(enumerate(block))):
        replacements = [] if statement.fixed else [[]]
        if statement.body and not statement.fixed and not statement.text.startswith("while"):
            index = re.match(r"for (\w+) in", statement.text)
            replacements.append([Statement(f"{index[1]} = 1"), *statement.body] if index else statement.body)
        replacements += [[replace(statement, text=text, simpler=())] for text in statement.simpler]
        replacements += [[replace(statement, body=body)] for body in _smaller_blocks(statement.body)]
        for replacement in replacements:
            yield [*block[:position], *replacement, *block[position + 1 :]]


def _words(case):
    return re.findall(r"\w+", case.source)


def _without_unused(case):
    """Drops the definitions and parameters that nothing names."""

    def pruned(block):
        kept = (each for each in block if "atomic" in each.text or each.text.partition(" = ")[0] not in unused)
        return [replace(each, body=pruned(each.body)) for each in kept]

    while True:
        words = _words(case)
        unused = {word for word in set(words) if words.count(word) == 1}
        parameters = {name: value for name, value in case.parameters.items() if name not in unused}
        smaller = replace(case, body=pruned(case.body), parameters=parameters)
        if smaller.source == case.source:
            return case
        case = smaller


def _names_are_bound(case):
    """A quick filter; whatever else is malformed fails differently, and is dropped for that."""
    try:
        code = compile(case.source, "<candidate>", "exec").co_consts[0]
    except SyntaxError:
        return False
    return not any(re.fullmatch(r"(v|s|k|j|u|acc|held)\d+", name) for name in code.co_names)
