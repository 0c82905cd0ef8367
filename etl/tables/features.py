"""Refusing a Delta table that uses a feature which SaFRO's commits would break."""

from deltalake import DeltaTable

from safro.errors import LakeStateError

# DROP FEATURE leaves the last two behind.
_SUPPORTED_FEATURES = {
    "changeDataFeed",
    "vacuumProtocolCheck",
    "checkpointProtection",
    "domainMetadata",
}
# A protocol may list these without using them. Their use shows in a property or a column.
_OPTIONAL_FEATURES = {"appendOnly", "invariants", "checkConstraints", "generatedColumns"}
_REFUSED_FLAGS = ("delta.appendOnly", "delta.randomizeFilePrefixes")
_LEGACY_PROTOCOL_FEATURES = {5: "columnMapping", 6: "identityColumns"}  # by writer version


def check_features(name: str, head: DeltaTable) -> None:
    """Raise LakeStateError if SaFRO cannot write to `head`, the newest version of table `name`."""
    protocol, properties = head.protocol(), head.metadata().configuration
    features = set(protocol.writer_features or ()) - _SUPPORTED_FEATURES - _OPTIONAL_FEATURES
    features |= {_LEGACY_PROTOCOL_FEATURES.get(protocol.min_writer_version, "")} - {""}
    causes = [f"the feature {feature}" for feature in sorted(features)]
    causes += [
        f"the property {key}"
        for key, value in sorted(properties.items())
        if key.startswith("delta.constraints.") or (key in _REFUSED_FLAGS and value == "true")
    ]
    causes += [
        f"a constraint on the column {column.name}"
        for column in head.schema().fields
        if not column.nullable or "delta.generationExpression" in column.metadata
    ]
    if causes:
        raise LakeStateError(
            f"The table `{name}` has {', '.join(causes)}, which SaFRO cannot write with. Nothing "
            "was changed. Remove that with ALTER TABLE ... DROP FEATURE, DROP CONSTRAINT or UNSET "
            "TBLPROPERTIES."
        )
