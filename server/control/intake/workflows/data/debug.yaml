# The fault is reproduced first. The reviews are those of `reviewed`.

opening: {use: reproduce}
