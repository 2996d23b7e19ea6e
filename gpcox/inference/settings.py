"""Every tuning number of the engine, with its reason."""

# Solves. A tolerance is a squared error, in posterior standard deviations.
SOLVE_LIMIT = 1000  # iterations; a solve that needs more has a useless preconditioner
DRAW_TOLERANCE = 1e-3  # per informed latent, which puts a draw's error at 3% of an sd
NEWTON_TOLERANCE = 1e-3  # relative; the next Newton step corrects what this one leaves
TRACE_TOLERANCE = 0.005  # times the root of the informed latents, which is the trace's own noise
BLOCK_COST = 200  # entries of a dense block that cost as much as one latent
DEVICE_ABOVE = 20_000  # the width from which a GPU repays its compilation
SINGLE_ABOVE = 4000  # the cost from which single precision is quicker
BATCH_VALUES = 1_000_000  # numbers in a batch of solves on a CPU; devices take 20 times more

# The preconditioner's dense block holds the latents that the data inform.
INFORMED = 0.1  # the information, over the prior's, from which a latent counts as informed
BLOCK_SIZES = ((500_000, 2048), (512, 1024), 512)  # at most: (width over, size), (bins over, size)
MANY_GROUPS = 4  # from here, each group has a block of its own, if one block cannot hold all
GROUP_BLOCK = (24, 2_000_000)  # its size may always be the first; entries in all, beyond that
SHARED_BLOCK = 256  # latents that the groups share, each of which is linked to all of theirs
ROUGH_BLOCK = 512  # far from the optimum, a block serves only a solve or two
STALE = (2.0, 0.7)  # the change in the log metric that calls for a new block: far, and near

# The Gaussian approximation.
PROBES = (12, 4)  # residuals that estimate the variances: small problems, and large ones
LARGE = 5000  # the width from which the bins themselves average out a probe's noise
MODE_PROBES = 8  # times as many for a mode, which no exact steps will correct
NEAR = (0.3, 0.6)  # a Newton step's change in the log rate: near the optimum under, far again over
CONVERGED = 0.25  # the last step, in sd. It is still taken, so what remains is a fraction of it
MODE_CONVERGED = 0.03  # the same for a mode
PATIENCE = 4  # updates, after which that limit loosens if exact steps will finish the job
FIRST_SLACK = 60.0  # on the trace's tolerance, while the parameters have far to go
DAMPED_ABOVE = 0.5  # a log rate's variance feeds back on itself from here
MOST_VARIANCE = 9.0  # beyond this, three-point quadrature of an exponential is meaningless
LEAST_CURVATURE = 0.2  # of the parameters' objective, where the prior alone gives 1
SECANT, BOOST = (0.6, 3.0), (0.1, 3.0)  # bounds on a secant correction, and on their product
OVERSHOT, REGAIN = -0.7, 1.3  # a slope reversed this much halves the radius; it grows back so
MODE_STEPS, MODE_TOLERANCE = 200, 1e-8  # Newton steps to a mode, and the last one's gain in nats
DIFFERENCE = 1e-4  # the step of finite differences in a standardised parameter

# Skipping the exact steps. A log rate's skewness is at most about its sd.
NARROW = 0.25  # the typical sd of a log rate, under which the Gaussian is worth testing
WIDE_BINS = (0.4, 0.01)  # and at most this share (second) of bins may exceed that variance (first)
NARROW_REACH = 0.16  # the change in log amplitude that one sd of a parameter may make
NARROW_PARAMETER = 0.2  # a parameter's sd, over the prior's
TEST_PAIRS = (8, 4)  # mirrored draws whose exact log weights test it: small problems, and large
FIELD_ERROR = 0.2  # those weights' sd per root of an informed latent: about a skewness of 0.3
PARAMETER_ERROR = 2.0  # their change as the parameters move an sd, over what noise alone gives

# Exact steps. The cost of a gradient is counted in latents and bins.
OVERHEAD = 600  # the cost of calling NumPy, per chain
BUDGET = 4e9  # about a minute on two cores
COMPILE_ABOVE = 4e8  # compiled chains are twice as quick, which repays compiling from here
LEAST_STEPS = 16  # in a chain, for its autocorrelation to show
LONGEST_RUN = 2048  # steps; past this, more of them are no cure
STEPS_AHEAD = 20  # that a fit is expected to take, when planning its budget
WATCHED_BINS = 48  # their rates stand for all
KEPT_VALUES = 2e7  # beyond this many latents in all, kept draws are thinned
DIVERGENT = 1000.0  # the error in the energy, in nats, at which Stan too calls a step divergent
WIDE_REACH = 0.25  # a posterior this wide in log amplitude has tails that need short steps
TABLE_REACH = 6.0  # sd of each parameter that the table of amplitudes spans
TABLE_VALUES = 5e6  # and its size, at most
TABLE_ERROR = 0.15  # the share of the steps that its errors may cause to be rejected
TRUSTED_SPAN = 4.0  # sd of a parameter over which the mean's linear response to it is used

# The population of short chains.
# Chains per effective draw. Each must shed the Gaussian's error, which speaks for few. But among
# many parameters some always mix slowly, and then only independent starts give effective draws.
CHAINS, MANY_PARAMETERS = (0.32, 0.85), 3
POPULATION_VALUES, LEAST_CHAINS = 8_000_000, 16  # memory limits their number, down to this
MANY_CHAINS = 64  # from here, their means give the effective sample size to a sixth
BUNDLES = 4  # of those chains, or of independent draws, are exported as one long chain each
SOLVED_STARTS = 16  # MGVI residuals, which show whether white noise would do for the other starts
WHITE = 1.1  # it does if their whitened variance is under this
SETTLING, SETTLING_STEPS = (2, 8), 2  # trajectories that find the step size, and their length
STEADY = 0.8  # they end when it shrinks by no more than this
BACK_OFF = 4.0  # a chain that has not yet moved tries steps this many times shorter
UNRULY = 0.02  # the share of the chains that the step size is not tuned for
EARLY_DIVERGENCES = 3  # times the verdict's share are allowed while the starts wear off
FIRST_ROUND = 3  # trajectories, which only tune the chains
CHANCE = 2.0  # standard errors of a drift that may be chance
DRIFT = 0.2  # sd between rounds, beyond that; what is still to come is about half as much
WIDENING = 0.03  # of a parameter's log sd between rounds; more means that a tail is still filling
MEMORY = 0.7  # the correlation across a round, over which a drift could hide
GRACE = 1.5  # a round that falls short by less than this factor may overrun the budget to finish
RETUNE_ABOVE = 2.5  # if a round must be this many times longer, better tuning is cheaper

# Adaptation.
FIRST_STEP, LONGEST_STEP = 0.4, 1.0  # radians of a standard normal's rotation
FIRST_REACH = 0.4  # the change in log amplitude at which chains start, at most
FIRST_LENGTH = 2.0  # of a trajectory; a little over a quarter turn gives independent draws
UNTESTED, LONG_LENGTH = 0.3, 10.0  # a parameter's sd over its prior's, and the length it calls for
MOST_STEPS = 1024  # in a trajectory, as in Stan
JITTER = (0.5, 1.2)  # varied steps break resonances, and let a chain out of a tight corner
ACCEPTANCE = (0.8, 0.9)  # for a narrow posterior, and a wide one
NUTS_ACCEPTANCE = (0.85, 0.93)
SHORTER = 1.6  # steps, after divergences
GAINS = (0.8, 0.35)  # of the step size's updates: in the first window, and later
COLLAPSE = (0.2, 1.5)  # under this acceptance, the gain is this
STEP_CHANGE = (-1.0, 0.4)  # bounds on one update of the log step size
WINDOWS = 12  # of warm-up, at most
WINDOW_DRAWS = 120  # in each, over all chains
PRIOR_DRAWS = 8  # per parameter: the weight of the old covariance against a window's
SLOW = 0.45  # the lag-one correlation over which trajectories lengthen
WORTH_LENGTHENING = 0.75  # the share of the squared jump per gradient that it must keep
MOST_LENGTHENING = 2.0  # in one window
SHORT_OF_TARGET = 0.25  # the acceptance may end the warm-up this far under its target
SETTLED = 0.3  # sd by which the means may still move between windows, beyond their noise
STUCK = 4  # rejections in a row after which a chain in warm-up starts afresh
RETUNE_ROOM = 4.0  # runs that the budget must leave room for, if one is to be discarded
WARM_UP_SHARE = 0.25  # of the budget, after which the warm-up ends
GROWTH = (1.25, 2.0)  # of a run that falls short, at a time
RETUNES = 4  # times that a run may be discarded for better tuning

# What a run aims for.
RATE_DRAWS, PARAMETER_DRAWS = 0.5, 0.3  # effective draws of each, per draw asked for
PRECISION_STEPS = 6  # per draw; a longer run is made only for the verdict
WIDTH_ERROR = 0.018  # the relative Monte Carlo error of the bands' width, at 1,000 draws

# The verdict. The first two are the limits at which RStan warns.
R_HAT = 1.05
EFFECTIVE_DRAWS = 400  # of every quantity, for 1,000 draws or more
LEAST_EFFECTIVE = 100  # and however few draws are asked for
TAIL_SHARE = 0.5  # of that limit, for the parameters' 5% and 95% quantiles
DIVERGENCES = 0.005  # their share of the steps. A divergent step is rejected, so a few do no harm

# The shear, for a few wide bins with large counts.
SHEAR_BINS = 160  # every gradient factorises matrices of this size
SHEAR_WIDTH = 30_000  # and multiplies by this many columns, at most
SHEAR_CLASSES = 96  # of latents whose amplitudes move alike
SHEAR_CORRECTIONS = (3, 40)  # Newton steps onto the sheet, at least and at most

# Leaps. Near ones vary in reach, so that some suit a sharp peak and some a broad one.
LEAPS = (True, False, False, True, False, False)  # after each step, whether each is a far one
LEAP_REACH = ((0.1, 3.0), (0.01, 30.0))  # in sd of the size, and in the closest places' distance

# Any NumPyro model.
SMALL_SITE, MOST_PARAMETERS = 16, 48  # latents in a site of parameters, and in all such sites
SECANT_STEP = 0.5  # of a latent's conditional sd; so long a step sees past a kink
WIDEST = 0.2  # the least precision of a direction, where a standard normal has 1
HESSIAN_BLOCK, HESSIAN_PROBES = 768, 64  # latents whose Hessian is dense, and probes for the rest

# Two optima.
RIVAL = 4.0  # nats; an optimum this near the best holds 2% of the mass, and so gets draws
MASS_ERROR = 0.3  # nats, at which the estimate of a mass stops
LANCZOS_PROBES = (61, 13)  # for small problems and large; primes suit any row length
