"""The statistics that offline and online analysis share."""
