"""The tile plans and the inverse map, which all designs share."""
