package alert

// Failure is the evidence of a crash: the first failure, and where a log reports it. It holds no log text.
type Failure struct {
	// Exception is the exception's type name.
	Exception string `json:"exception,omitempty" cbor:"exception,omitempty"`
	// Signature names the entry of the signature table that gave the cause.
	Signature string `json:"signature,omitempty" cbor:"signature,omitempty"`
	ExitCode  int    `json:"exit_code,omitempty" cbor:"exit_code,omitempty"`
	Signal    int    `json:"signal,omitempty" cbor:"signal,omitempty"`
	// LocalRank is the process's index on its host, if known.
	LocalRank *int   `json:"local_rank,omitempty" cbor:"local_rank,omitempty"`
	Path      string `json:"path,omitempty" cbor:"path,omitempty"`
	Line      int64  `json:"line,omitempty" cbor:"line,omitempty"`
}
