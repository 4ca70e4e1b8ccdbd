"""What differs between arms: the axes of a comparison, and a label for each arm."""

import json
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

from pzbench.backends import get_packages
from pzbench.backends.pool.machine import Environment
from pzbench.benchmarks.study.records import NON_IDENTITY_KEYS, Study
from pzbench.benchmarks.verdict.arms import Arm, get_loop_type
from pzbench.benchmarks.verdict.sources import format_source_letter
from pzbench.common.spec_files import flatten_tree

# With more differing spec keys than this, a label has the name of the arm's source instead.
_MAX_LABEL_KEY_COUNT = 3
_VERSION_AXIS = "library version"
_MACHINE_AXES: list[tuple[str, Callable[[Environment], str]]] = [
    ("hardware", lambda environment: environment.hardware),
    ("hardware", lambda environment: f"{environment.cores} cores"),
    ("loop type", get_loop_type),
]


class _Qualifier(NamedTuple):
    axis: str
    text: str


def find_axes(arms: Sequence[Arm]) -> list[str]:
    """Return what differs between `arms`, such as "framework", "device" or a spec key."""
    axes = ["framework"] if len({arm.backend for arm in arms}) > 1 else []
    qualifiers = _find_qualifiers(arms, is_exhaustive=True)
    return list(dict.fromkeys(axes + [item.axis for arm in arms for item in qualifiers[arm]]))


def assign_labels(
    arms: Sequence[Arm], format_backend: Callable[[str], str] = str
) -> dict[Arm, str]:
    """Return unique labels, such as "jax", "jax 0.10.2" or "torch (T4, split_seed=5)"."""
    labels = {}
    for arm, qualifiers in _find_qualifiers(arms).items():
        name = format_backend(arm.backend)
        package = next(iter(get_packages(arm.backend)), arm.backend)
        version = _get_version(arm, package)
        if (qualifier := _Qualifier(_VERSION_AXIS, f"{package} {version}")) in qualifiers:
            qualifiers.remove(qualifier)
            name += f" {version}"
        labels[arm] = _join_label(name, qualifiers)
    return _make_unique(labels)


def assign_ids(arms: Sequence[Arm]) -> dict[Arm, str]:
    """Return the keys of `compare --json`: the backend, after a letter if sources are several."""
    sources = list(dict.fromkeys(arm.source for arm in arms))
    ids: dict[Arm, str] = {}
    for peers in _group_by(arms, lambda arm: (arm.source, arm.backend)):
        letter = format_source_letter(sources.index(peers[0].source))
        name = f"{letter}:" * (len(sources) > 1) + peers[0].backend
        ids |= {arm: _join_label(name, items) for arm, items in _find_qualifiers(peers).items()}
    return _make_unique(ids)


def find_differing_settings(studies: Sequence[Study]) -> dict[str, list[object]]:
    """Return the value in each of `studies`, for the data and the spec keys that differ."""
    data_hashes = {study.data_hash for study in studies}
    has_unique_names = len({study.catalog for study in studies}) >= len(data_hashes)
    settings: dict[str, list[object]] = defaultdict(list)
    for study in studies:
        if len(data_hashes) > 1:
            suffix = "" if has_unique_names else f" {study.data_hash[:8]}"
            settings["catalog"].append(study.catalog + suffix)
        settings["method_version"].append(study.method_version)
        for key, value in flatten_tree(study.spec.model_dump(exclude=NON_IDENTITY_KEYS)):
            settings[key].append(value)
    return {key: values for key, values in settings.items() if len(set(map(str, values))) > 1}


def format_setting(value: object) -> str:
    return value if isinstance(value, str) else json.dumps(value)


def join_words(words: Iterable[str]) -> str:
    *others, last = words
    return f"{', '.join(others)} and {last}" if others else last


def _find_qualifiers(
    arms: Sequence[Arm], is_exhaustive: bool = False
) -> dict[Arm, list[_Qualifier]]:
    """Unless `is_exhaustive`, the long CPU models qualify only arms that are otherwise equal."""
    qualifiers: dict[Arm, list[_Qualifier]] = {arm: [] for arm in arms}

    def add_if_differing(axis: str, texts: Mapping[Arm, str]) -> None:
        if len(set(texts.values())) > 1:
            for arm, text in texts.items():
                qualifiers[arm].append(_Qualifier(axis, text))

    for axis, texts in _describe_configurations(arms):
        add_if_differing(axis, texts)
    for axis, texts in _describe_specs(arms):
        add_if_differing(axis, texts)

    def group_duplicates() -> list[list[Arm]]:
        return _group_by(arms, lambda arm: (arm.backend, *qualifiers[arm]))

    peer_groups = _group_by(arms, lambda arm: (arm.backend, arm.configurations[0].gpu))
    for axis, describe in _MACHINE_AXES:
        for peers in peer_groups if is_exhaustive else group_duplicates():
            texts = {
                arm: _join(map(describe, arm.environments)) for arm in peers if arm.environments
            }
            add_if_differing(axis, texts)
    for duplicates in group_duplicates():
        add_if_differing("repeat", {arm: arm.source.name for arm in duplicates})
    return qualifiers


def _describe_configurations(arms: Sequence[Arm]) -> Iterator[tuple[str, dict[Arm, str]]]:
    """Yield each axis with the arms' values. Versions are compared within a backend."""
    for peers in _group_by(arms, lambda arm: arm.backend):
        yield from ((_VERSION_AXIS, texts) for texts in _describe_versions(peers))
    yield (
        "device",
        {arm: _join(item.gpu or item.device for item in arm.configurations) for arm in arms},
    )
    yield (
        "matmul precision",
        {arm: _join(item.format_matmul_precision() for item in arm.configurations) for arm in arms},
    )


def _describe_versions(peers: Sequence[Arm]) -> Iterator[dict[Arm, str]]:
    """Yield only the libraries that distinguish arms which the earlier ones did not."""
    libraries = dict.fromkeys(
        name for arm in peers for item in arm.configurations for name, _ in item.versions
    )
    keys: dict[Arm, tuple[str, ...]] = dict.fromkeys(peers, ())
    for library in libraries:
        versions = {arm: _get_version(arm, library) for arm in peers}
        extended_keys = {arm: (*keys[arm], versions[arm]) for arm in peers}
        if len(set(extended_keys.values())) > len(set(keys.values())):
            keys = extended_keys
            yield {
                arm: f"{library} {version}" if version else f"no {library}"
                for arm, version in versions.items()
            }


def _describe_specs(arms: Sequence[Arm]) -> Iterator[tuple[str, dict[Arm, str]]]:
    studies = {arm: study for arm in arms if (study := arm.source.study)}
    settings = find_differing_settings(list(studies.values()))
    settings.pop("matmul_precision", None)  # the configuration has it, as measured
    if len(settings) > _MAX_LABEL_KEY_COUNT:
        yield "spec", {arm: arm.source.name for arm in studies}
        return
    for key, values in settings.items():
        texts = (f"{key}={format_setting(value)}" for value in values)
        yield key, dict(zip(studies, texts, strict=True))


def _get_version(arm: Arm, library: str) -> str:
    return _join(dict(item.versions).get(library, "") for item in arm.configurations)


def _join(texts: Iterable[str]) -> str:
    return " + ".join(sorted(set(texts) - {""}))


def _join_label(name: str, qualifiers: Sequence[_Qualifier]) -> str:
    texts = ", ".join(qualifier.text for qualifier in qualifiers if qualifier.text)
    # Labels are drawn in figures, where `$` starts a formula.
    return re.sub(r"[^\w .,:=/()+-]", "_", f"{name} ({texts})" if texts else name)


def _make_unique(names: Mapping[Arm, str]) -> dict[Arm, str]:
    """Names coincide if they differed only in characters that were replaced."""
    counts = Counter(names.values())
    return {
        arm: name if counts[name] == 1 else f"{name} #{index}"
        for index, (arm, name) in enumerate(names.items(), start=1)
    }


def _group_by(arms: Iterable[Arm], get_key: Callable[[Arm], object]) -> list[list[Arm]]:
    groups = defaultdict(list)
    for arm in arms:
        groups[get_key(arm)].append(arm)
    return list(groups.values())
