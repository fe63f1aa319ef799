"""The dynamic selection methods of DESlib and deskit. Most of them subclass `base.Classic`."""

from dynens.fusion.base import Method
from dynens.fusion.classic.base import Classic
from dynens.fusion.classic.clustering import DesClustering, StaticSelection
from dynens.fusion.classic.dcs import LCA, MCB, MLA, OLA, APosteriori, APriori, Rank
from dynens.fusion.classic.des import KNOP, DesKNN, DesMI, DesP, KnoraE, KnoraIU, KnoraU
from dynens.fusion.classic.dews import DewsI, DewsIV, DewsT, DewsU, DewsV
from dynens.fusion.classic.lwse import LwseI, LwseU
from dynens.fusion.classic.meta import MetaDES
from dynens.fusion.classic.potential import RRC, DesKL, Exponential, Logarithmic, MinimumDifference
from dynens.fusion.classic.regions import Region

CLASSIC_METHODS: dict[str, type[Method]] = {
    "ola": OLA,
    "lca": LCA,
    "mla": MLA,
    "rank": Rank,
    "mcb": MCB,
    "a_priori": APriori,
    "a_posteriori": APosteriori,
    "knora_e": KnoraE,
    "knora_u": KnoraU,
    "knop": KNOP,
    "des_p": DesP,
    "des_knn": DesKNN,
    "des_clustering": DesClustering,
    "des_mi": DesMI,
    "meta_des": MetaDES,
    "rrc": RRC,
    "des_kl": DesKL,
    "exponential": Exponential,
    "logarithmic": Logarithmic,
    "minimum_difference": MinimumDifference,
    "static_selection": StaticSelection,
    "dews_u": DewsU,
    "dews_i": DewsI,
    "dews_v": DewsV,
    "dews_iv": DewsIV,
    "dews_t": DewsT,
    "lwse_u": LwseU,
    "lwse_i": LwseI,
    "knora_iu": KnoraIU,
}

__all__ = ["CLASSIC_METHODS", "Classic", "Region"]
