"""Does the label predict retention that it has not seen?"""
