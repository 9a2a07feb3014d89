package alert

// Kind is the kind of an alert.
type Kind string

// The kinds of alert.
const (
	SlowRank       Kind = "slow_rank"
	SlowLink       Kind = "slow_link"
	Hang           Kind = "hang"
	Crash          Kind = "crash"
	Stall          Kind = "stall"
	StepRegression Kind = "step_regression"
	Imbalance      Kind = "imbalance"
	Loss           Kind = "loss"
	Blind          Kind = "blind"
)

// kindInfo is one row of the kind table.
type kindInfo struct {
	kind Kind
	// firing and resolved state the incident in a headline. An alert also resolves
	// when its job ends, so resolved must not claim a recovery.
	firing, resolved string
	// location, if set, joins the faulty ranks and hosts to that statement.
	location string
	// stopsJob is set when the job makes no progress, so that a lost fraction is not reported.
	stopsJob bool
	// isEvent is set for an incident that has no duration.
	isEvent bool
}

var kindTable = []kindInfo{
	{kind: SlowRank, firing: "a rank is slow", resolved: "a rank was slow"},
	{kind: SlowLink, firing: "the network is slow", resolved: "the network was slow", location: " at "},
	{kind: Hang, firing: "the job hangs", resolved: "the job hung", location: ", waiting for ", stopsJob: true},
	{kind: Crash, firing: "the job failed", resolved: "the job failed", location: ", first at ", stopsJob: true, isEvent: true},
	{kind: Stall, firing: "the host stalls the whole job", resolved: "the host stalled the whole job"},
	{kind: StepRegression, firing: "the whole job has slowed down", resolved: "the whole job slowed down"},
	{kind: Imbalance, firing: "the work is uneven across ranks", resolved: "the work was uneven across ranks"},
	{kind: Loss, firing: "the loss is abnormal", resolved: "the loss was abnormal"},
	{kind: Blind, firing: "some data is missing", resolved: "some data was missing"},
}

// Kinds lists every kind of alert.
var Kinds = func() []Kind {
	kinds := make([]Kind, len(kindTable))
	for i, row := range kindTable {
		kinds[i] = row.kind
	}
	return kinds
}()

// info returns the kind's row. A kind that a later build stored gets a generic one.
func (k Kind) info() kindInfo {
	for _, row := range kindTable {
		if row.kind == k {
			return row
		}
	}
	return kindInfo{kind: k, firing: "a " + string(k) + " alert is firing", resolved: "a " + string(k) + " alert fired"}
}
