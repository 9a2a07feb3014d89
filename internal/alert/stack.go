package alert

// Stack is a Python stack that one or more ranks of a hung job share.
type Stack struct {
	Ranks []int `json:"ranks" cbor:"ranks"`
	// Collective is the operation that these ranks are blocked in, or empty.
	Collective string `json:"collective,omitempty" cbor:"collective,omitempty"`
	// Frames lists the innermost frame first.
	Frames []StackFrame `json:"frames" cbor:"frames"`
}

// StackFrame is one frame of a Stack.
type StackFrame struct {
	Function string `json:"function" cbor:"function"`
	File     string `json:"file" cbor:"file"`
	Line     int    `json:"line" cbor:"line"`
}
