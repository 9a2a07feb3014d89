package trainlog

import (
	"bytes"
	"encoding/json/jsontext"
	"encoding/json/v2"
	"path/filepath"
	"regexp"
	"strconv"
	"strings"

	"monitord/internal/profile"
)

var errorFilePathPattern = regexp.MustCompile(`(^|/)attempt_\d+/\d+/error\.json$`)

// errorFile is what torchrun's @record decorator writes for a worker's uncaught exception.
type errorFile struct {
	Message struct {
		// Message is "Type: text".
		Message   string `json:"message"`
		ExtraInfo struct {
			Traceback string `json:"py_callstack"`
			// Timestamp is in epoch seconds.
			Timestamp string `json:"timestamp"`
		} `json:"extraInfo"`
	} `json:"message"`
}

func matchErrorFilePath(path string) (profile.PathMatch, bool) {
	if filepath.Base(path) != "error.json" || !errorFilePathPattern.MatchString(path) {
		return profile.PathMatch{}, false
	}
	return profile.PathMatch{Feed: profile.TrainingLog, Unit: path, Rank: profile.Unknown}, true
}

// frameErrorFile implements profile.Format.Frame. The file is one JSON value with no final newline.
func frameErrorFile(data []byte, final bool) int {
	if final || len(data) > profile.MaxLine || jsontext.Value(data).IsValid(jsontext.AllowInvalidUTF8(true)) {
		return len(data)
	}
	return 0
}

// errorFileDecoder reads an error.json.
type errorFileDecoder struct{ log *decoder }

// Decode implements profile.LineDecoder.
func (e errorFileDecoder) Decode(path string, _ int64, data []byte) error {
	d := e.log
	var file errorFile
	if len(bytes.TrimSpace(data)) == 0 {
		return nil
	}
	err := json.Unmarshal(data, &file, jsontext.AllowInvalidUTF8(true))
	message := []byte(file.Message.Message)
	name := cutExceptionName(message)
	if err != nil || len(name) == 0 {
		d.out.Problemf(path, "not a complete torchrun error file; skipped")
		return nil
	}
	// The traceback has the qualified name of the class.
	for line := range strings.Lines(file.Message.ExtraInfo.Traceback) {
		if qualified := cutExceptionName([]byte(strings.TrimSuffix(line, "\n"))); hasSuffix(qualified, "."+string(name)) {
			name = qualified
			break
		}
	}
	seconds, _ := strconv.ParseInt(file.Message.ExtraInfo.Timestamp, 10, 33) // Zero if malformed.
	d.path, d.lineNumber = path, 1
	d.setFromTraining()
	line := &eventLine{line: message, body: message}
	failure := *profile.NewFailure(profile.CauseException, profile.Exited)
	failure.Exception = string(name)
	if !d.readLauncherException(line, &failure, seconds*1e9) {
		d.classify(line, &failure)
		d.addExit(failure, "a worker of torchrun failed", seconds*1e9)
	}
	return nil
}
