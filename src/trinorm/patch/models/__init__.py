"""All that `patch` knows of particular models, in a file for each. A proof decides whether any of it fits."""

from trinorm.patch.models import boltz, esmfold, opendde, openfold, protenix, rf3

MODELS = (boltz.MODEL, openfold.MODEL, protenix.MODEL, opendde.MODEL, rf3.MODEL, esmfold.MODEL)
