"""Common English nouns, for `task:next-word`. Each is one token in SmolLM2's vocabulary."""

_TEXT = """
apple arm army baby bag ball bank bath beach bear bed bee bell belt bird boat bone book boot bottle
bowl box brain bread brick bridge brush bus butter cake camp candle car card cat chain chair cheese
chicken church city clock cloud coal coat coffee coin corn cow cream crown cup desk doctor dog door
dream dress drum duck dust ear egg engine eye farm fence field finger fire fish flag floor flower
foot forest fork fox frog fruit garden gate gift glass goat gold grass hair hammer hand hat heart
hill honey horse hotel house ice ink iron island jacket jar key king kitchen knee knife lake lamp
leaf leg lemon letter lion lock map market meat milk mirror money monkey moon mountain mouse mouth
nail neck needle nest nose ocean oil onion oven paint paper park pen pencil piano pig pipe plane
plate pocket pond pot potato queen rabbit radio rain rice ring river road rock roof rope rose salt
sand school seed sheep shell shirt ship shoe silver sky smoke snake snow soap soup spider spoon star
steam stone storm sugar sun table tail tea tent tiger tooth tower town train tree truck valley wall
water wheel wind window wing wolf wood wool
"""
NOUNS = _TEXT.split()
