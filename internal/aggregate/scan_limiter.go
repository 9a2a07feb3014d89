package aggregate

// scanCreditPerRecord is the number of open records that may be visited per input record.
const scanCreditPerRecord = 32

// scanLimiter amortizes scans of the open records, so that their cost is linear in the input.
type scanLimiter struct {
	// Cost counts the visited records that exceed the accumulated credit.
	Cost int `cbor:"Debt"`
	// Deferred is set while a requested scan is postponed.
	Deferred bool `cbor:"Owed"`
}

// allowScan is called for each input record, and reports whether to scan the open records now. A request
// over the limit is deferred.
func (l *scanLimiter) allowScan(requested bool, open int) bool {
	l.Cost = max(l.Cost-scanCreditPerRecord, 0)
	due := requested || l.Deferred
	l.Deferred = due && l.Cost > scanCreditPerRecord*open
	if !due || l.Deferred {
		return false
	}
	l.Cost += open
	return true
}

// capCost limits Cost to that of the remaining open records, so that closed steps delay no later step.
func (l *scanLimiter) capCost(open int) { l.Cost = min(l.Cost, scanCreditPerRecord*open) }
