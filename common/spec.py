"""The spec: every choice in a study, typed and validated."""

from typing import TYPE_CHECKING, Any, Self

from pydantic import ValidationInfo, create_model, model_validator

from pzbench.common.methods.registry import (
    FLAGGERS,
    PHOTOZ_SOURCES,
    SECTIONS,
    format_flagger_names,
    get_methods,
)
from pzbench.common.settings import SharedSpec

SPEC_FORMAT = 3

if TYPE_CHECKING:
    _AllSections = SharedSpec
else:
    _fields: dict[str, Any] = {name: (section, section()) for name, section in SECTIONS.items()}
    _AllSections = create_model("_AllSections", __base__=SharedSpec, **_fields)


class Spec(_AllSections):
    @model_validator(mode="before")
    @classmethod
    def _drop_unregistered_sections(cls, tree: Any, info: ValidationInfo) -> Any:
        """A stored file has a section for every method registered when it was written."""
        if info.mode != "json" or not isinstance(tree, dict):
            return tree
        return {
            key: value
            for key, value in tree.items()
            if key in cls.model_fields or not isinstance(value, dict)
        }

    @model_validator(mode="after")
    def _check_methods_are_compatible(self) -> Self:
        selections = (
            ("method", self.method, FLAGGERS),
            ("photoz.method", self.photoz.method, PHOTOZ_SOURCES),
        )
        for key, name, registry in selections:
            if name not in registry:
                raise ValueError(f"{key} = {name!r}: it should be one of {', '.join(registry)}")
            registry[name](self).validate_spec()
        if self.catalog.auxiliary_columns and not FLAGGERS[self.method].accepts_auxiliary_features:
            supporting_flaggers = format_flagger_names(
                lambda flagger: flagger.accepts_auxiliary_features
            )
            raise ValueError(f'errors and extra columns need method = "{supporting_flaggers}"')
        if self.matmul_precision != "float32" and not any(
            method.network_names for method in get_methods(self)
        ):
            raise ValueError("matmul_precision applies to networks, and this spec trains none")
        return self
